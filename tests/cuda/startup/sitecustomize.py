"""With this folder and its parent on PYTHONPATH, any Python program finds the stand-in's cards."""

from stand_in.linking import install

install()
