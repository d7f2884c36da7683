"""HDF5 itself. libhdf5 writes our files, but never reads one.

Anyone can compute a seal, and on a forged file libhdf5 can crash or loop for ever. So we parse the part
of the format that we need: what we write, and what h5py and h5repack make of it. The names of structures
are those of the HDF5 File Format Specification. A malformed file may raise any ordinary exception.
"""
