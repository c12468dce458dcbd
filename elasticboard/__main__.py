import sys

from elasticboard.cli import main

sys.exit(main())
