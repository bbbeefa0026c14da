"""Turns the configs of DeepSpeed and ORTTrainer into ordinary chains. The core never imports this."""

from fzero.interop.config import Config
from fzero.interop.deepspeed import from_deepspeed
from fzero.interop.ort import from_ort

__all__ = ["Config", "from_deepspeed", "from_ort"]
