import sys

from tests.hardware.command import main

sys.exit(main())
