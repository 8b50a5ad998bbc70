import sys

from nvdsl.cli import main

sys.exit(main())
