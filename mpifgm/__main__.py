import sys

from mpifgm.cli import main

sys.exit(main())
