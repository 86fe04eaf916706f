import sys

from tex.cli.main import main

sys.exit(main())
