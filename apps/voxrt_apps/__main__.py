import sys

from voxrt_apps.cli import main

sys.exit(main())
