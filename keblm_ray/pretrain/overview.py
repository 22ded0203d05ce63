from keblm_ray.pretrain.pipeline import overview_of as overview_of  # forward
