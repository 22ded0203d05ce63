def assemble_for_inference(saved, head, device):  # transitional
    return saved.load(head, device)
