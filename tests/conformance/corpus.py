"""The whole corpus, by name."""

from tests.conformance.cases import COMPILED
from tests.conformance.instructions import FORMS

CASES = {case.name: case for case in [*COMPILED, *(form.case() for form in FORMS)]}
