"""How a global batch is shared among ranks, micro-batches and lanes."""

from open_llama.config.schema import Config
from open_llama.errors import UserError

_DEFAULT_DEVICE_BATCH = 8
_DEFAULT_LANES = 8


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, at_most)), 0, -1) if number % divisor == 0)


def global_batch_size(config: Config, ranks: int) -> int:
    per_device = config.training.get("per_device_train_batch_size", _DEFAULT_DEVICE_BATCH)
    return config.data.global_batch_size or per_device * config.training.get("gradient_accumulation_steps", 1) * ranks


def lane_count(config: Config, batch_size: int) -> int:
    lanes = config.data.lanes or largest_divisor(batch_size, _DEFAULT_LANES)
    if batch_size % lanes:
        raise UserError(f"data.lanes: {lanes} does not divide the global batch of {batch_size} rows")
    return lanes


def micro_batches(config: Config, batch_size: int, ranks: int) -> tuple[int, int]:
    """Rows in one forward pass, and passes in one step. The configured device batch is an upper bound."""
    if batch_size % ranks:
        raise UserError(f"data.global_batch_size: {ranks} ranks cannot share {batch_size} rows equally")
    rows = batch_size // ranks
    accumulation = config.training.get("gradient_accumulation_steps")
    limit = config.training.get("per_device_train_batch_size", rows if accumulation else _DEFAULT_DEVICE_BATCH)
    per_device = largest_divisor(rows, min(limit, rows // (accumulation or 1)))
    return per_device, rows // per_device
