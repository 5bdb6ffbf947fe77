"""The first import of the ranks' fork server. The others take half as long with the garbage collector off."""

import gc

gc.disable()
