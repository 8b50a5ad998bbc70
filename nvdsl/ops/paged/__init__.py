"""`paged_attention`: its interface, its schedule, and two kernels that serve every GPU."""
