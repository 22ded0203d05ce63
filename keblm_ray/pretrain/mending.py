from keblm_ray.pretrain.publish import require_weights as require_weights  # forward
