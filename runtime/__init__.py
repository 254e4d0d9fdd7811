"""Runs compiled folders. Needs NumPy, safetensors and the device's driver package only."""

from accc.runtime.errors import Error
from accc.runtime.loader import load
from accc.runtime.session import Session
from accc.runtime.state import StatefulSession

__all__ = ["Error", "Session", "StatefulSession", "load"]
