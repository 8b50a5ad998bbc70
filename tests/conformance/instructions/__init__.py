"""One kernel for each form of each scalar instruction, checked against exact Python arithmetic."""

from tests.conformance.instructions import conversions, floats, integers

FORMS = [*integers.forms(), *floats.forms(), *conversions.forms()]
BLACKWELL_FORMS = floats.blackwell_forms()
