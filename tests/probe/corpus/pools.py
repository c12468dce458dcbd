"""Works in pools of threads and of forked and spawned processes."""

import concurrent.futures
import multiprocessing
import threading

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(abs, [-1, -2]))
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        print(list(threads.map(abs, [-3])))
    print([thread.name for thread in threading.enumerate()])
