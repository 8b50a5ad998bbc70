import re

from tests.driver.stand_in import ROOT


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
