from keblm_ray.model.encoder import (
    copy_masked_lm_head,  # noqa: F401  # forward
    hold_decoder_in_half,  # noqa: F401  # forward
)
