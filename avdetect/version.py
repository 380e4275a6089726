import time

VERSION = "0.6.0"
IMPORT_TIME_NS = time.time_ns()  # a source file modified after this may differ from the running code
