"""The whole corpus, and our own kernels, by name."""

from tests.conformance.cases import COMPILED
from tests.conformance.chapters import CHAPTERS
from tests.conformance.instructions import BLACKWELL_FORMS, FORMS
from tests.conformance.operations import OPERATIONS

ALL = [*COMPILED, *CHAPTERS, *OPERATIONS, *(form.case() for form in FORMS + BLACKWELL_FORMS)]
CASES = {case.name: case for case in ALL}
