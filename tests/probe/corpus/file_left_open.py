"""Files that only the interpreter's end flushes."""

import gzip
import time

table = open("results.csv", "w")
table.write("step,loss\n1,0.5\n")
packed = gzip.GzipFile("results.gz", "wb", mtime=0)
packed.write(b"1,0.5\n")
time.sleep(1)
