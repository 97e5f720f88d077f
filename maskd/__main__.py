import sys

from maskd.cli.main import main

sys.exit(main())
