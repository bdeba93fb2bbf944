import sys

from edge_lab.cli import main

sys.exit(main())
