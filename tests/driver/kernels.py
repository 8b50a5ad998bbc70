"""Small kernels for exercising the driver."""

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"

#: y[i] = x[i] + 1, for one block. `reserve` also has 8 KiB of static shared memory.
INCREMENT = (
    HEADER
    + """
.visible .entry increment(.param .u64 x, .param .u64 y) {
    .reg .b32 i, v; .reg .b64 from, to;
    mov.u32 i, %tid.x;
    ld.param.u64 from, [x];
    ld.param.u64 to, [y];
    mad.wide.u32 from, i, 4, from;
    mad.wide.u32 to, i, 4, to;
    ld.global.u32 v, [from];
    add.u32 v, v, 1;
    st.global.u32 [to], v;
}
.visible .entry reserve(.param .u64 y) .maxntid 64 {
    .shared .align 4 .b8 fixed[8192];
    .reg .b32 v; .reg .b64 to;
    mov.u32 v, %dynamic_smem_size;
    st.volatile.shared.u32 [fixed], v;
    ld.param.u64 to, [y];
    st.global.u32 [to], v;
}
"""
)

#: Each block writes the size of its cluster.
CLUSTER_SIZE = (
    HEADER.replace("sm_80", "sm_90a")
    + """
.visible .entry cluster_size(.param .u64 y) {
    .reg .b32 i, v; .reg .b64 to;
    mov.u32 i, %ctaid.x;
    mov.u32 v, %cluster_nctarank;
    ld.param.u64 to, [y];
    mad.wide.u32 to, i, 4, to;
    st.global.u32 [to], v;
}
"""
)


def faulty(statement):
    return f"""{HEADER}
.visible .entry faulty(.param .u64 y) {{
    .reg .b64 to;
    ld.param.u64 to, [y];
    {statement};
}}
"""
