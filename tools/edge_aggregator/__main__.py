import sys

from edge_aggregator.cli import main

sys.exit(main())
