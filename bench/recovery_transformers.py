"""recovery_rank.py as a script that has transformers among its imports."""

from recovery_rank import main
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

main()
