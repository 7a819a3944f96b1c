"""Lets SGLang import torchvision, whose build on PyPI lacks its operators beside a CPU torch."""

import sys
import types

_NAME = "torchvision._meta_registrations"
sys.modules[_NAME] = types.ModuleType(_NAME)
