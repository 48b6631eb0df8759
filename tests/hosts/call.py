"""Runs the pickled call in a file, and writes its value beside it. See `Host.submit`."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    path = Path(sys.argv[1])
    function, args = pickle.loads(path.read_bytes())
    path.with_suffix(".value").write_bytes(pickle.dumps(function(*args)))
