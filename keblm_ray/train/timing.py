from keblm_ray.train.loop import train


def time_steps(stage, steps, data, device):  # transitional
    train(stage, steps, data, {}, device)
