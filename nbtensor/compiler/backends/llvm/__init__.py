"""The native back end. It writes LLVM's language already vectorised, and skips LLVM's optimiser."""
