"""What a forward() depends on, and the checks with which each call makes sure that it is still the same.

1. `recorder` watches the probe and one real call. Its result is a `Reads`, which the manifest stores.
2. `contents` follows a `Reads` from the module. It gives digests for the key, and a `Watch`, which compares the
   addresses of all that it met in one pass in C.
3. `weights` hashes every byte of the tensors that were met, and `scales` measures a call's inputs.
4. `comparisons` and `branches` tell when an engine must be compared with PyTorch again, and `entries` then whether
   the caches outside the module still hold what was traced.

A value whose reads cannot be recorded counts as a whole. A value that cannot be hashed counts by its identity.
"""
