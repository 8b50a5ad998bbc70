"""The whole corpus, and our own kernels, by name."""

from tests.conformance.cases import COMPILED
from tests.conformance.chapters import CHAPTERS
from tests.conformance.instructions import FORMS

CASES = {case.name: case for case in [*COMPILED, *CHAPTERS, *(form.case() for form in FORMS)]}
