"""Each attack compared with its implementations in other libraries: `make peers`, `python -m benchmarks.attacks`."""

import sys
from types import ModuleType

# adv-lib imports visdom, which no longer builds, but uses it only for plotting.
sys.modules.setdefault("visdom", ModuleType("visdom"))
