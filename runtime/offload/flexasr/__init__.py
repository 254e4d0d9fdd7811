"""The ILA of FlexASR, at the memory map of harvard-acc/FlexASR."""

from accc.runtime.offload.flexasr.model import flexasr

__all__ = ["flexasr"]
