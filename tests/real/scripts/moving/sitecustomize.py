"""Makes a future torch: the names in $MOVED are renamed throughout torch.distributed's Python source."""

import os
import re
from importlib.machinery import SourceFileLoader

MOVED = re.compile(rf"\b({os.environ['MOVED'].replace(',', '|')})\b")
stock = SourceFileLoader.get_code


def get_code(loader, name):
    if name.startswith("torch.distributed") and MOVED.search(source := loader.get_source(name)):
        return compile(MOVED.sub(r"\1_moved", source), loader.path, "exec", dont_inherit=True)
    return stock(loader, name)


SourceFileLoader.get_code = get_code
