"""The back end for processors: loop IR to object code through LLVM, run by a pool of threads."""
