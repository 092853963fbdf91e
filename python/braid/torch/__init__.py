"""The PyTorch backend "braid". An installed package registers it by itself; importing this does so too."""

from braid._register import register

register()
