"""Backend `megatron`. Of its modules, `rules` and `settings` work without Megatron-Core."""

import warnings

# It warns of each library of kernels that is missing, and calls collectives by their older names.
warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", ".*(reduce_scatter|all_gather_into)_tensor", FutureWarning)
