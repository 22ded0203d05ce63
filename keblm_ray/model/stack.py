"""A bundle in memory: the backbone, any adapters with their fusion, and a task's head."""

import json
from pathlib import Path

import safetensors.torch
import torch
from adapters import AdapterConfig
from adapters.composition import Fuse
from torch import nn

from keblm_ray.model.bundle import Bundle
from keblm_ray.model.encoder import fastest_encoder
from keblm_ray.model.loading import load_model, load_tokenizer
from keblm_ray.model.parameters import copy_weights, trainable
from keblm_ray.model.view import View
from keblm_ray.storage import Location

HEAD_FILE = "heads/task.safetensors"
FUSION, ADAPTERS = ".adapter_fusion_layer.", ".adapters."
"""How `adapters` names their parameters."""


class Stack(nn.Module):
    """What the bundle leaves out is drawn from torch's random state."""

    def __init__(self, bundle: Bundle, head: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.bundle, self.device, self.head = bundle, device, head
        self.model = load_model(bundle.backbone)
        self.route = self._add_knowledge() if bundle.adapters else None
        self.model.requires_grad_(False)
        self.to(device)
        self.encoder = fastest_encoder(self.model, bundle.backbone)

    def unfreeze(self, fusion_only: bool) -> None:
        for name, weight in self.model.base_model.named_parameters():
            weight.requires_grad_(FUSION in name or not fusion_only)

    def for_training(self) -> View:
        forward = self.encoder.training(self.route)
        return View(forward, self.head.train(), self.bundle.backbone.tokenizer)

    def for_inference(self) -> View:
        """Good until the weights next change."""
        forward = self.encoder.inference(self.route)
        return View(forward, self.head.eval(), self.bundle.backbone.tokenizer)

    def load_head(self) -> None:
        self.head.load_state_dict(safetensors.torch.load((self.bundle / HEAD_FILE).read_bytes()))

    def save(self, folder: Location, with_backbone: bool) -> None:
        """In the layout of a pretrained model's folder, which stock `adapters` loads."""
        backbone = self.bundle.backbone
        tokenizer = load_tokenizer(backbone.name, backbone.revision)
        with folder.uploading() as local:
            tokenizer.save_pretrained(local / "tokenizer")
            if with_backbone:
                self._save_backbone(local / "backbone")
                tokenizer.save_pretrained(local / "backbone")
            (local / "adapters").mkdir()
            for name in self.bundle.adapters:
                path = str(local / "adapters" / name)
                self.model.save_adapter(path, name, with_head=False, use_safetensors=True)
            if self.route:
                path = str(local / "fusion")
                self.model.save_adapter_fusion(path, self.route, use_safetensors=True)
        if head := copy_weights(trainable(self.head)):
            (folder / HEAD_FILE).write_bytes(safetensors.torch.save(head))

    def _add_knowledge(self) -> Fuse:
        bundle, fusion = self.bundle, Fuse(*self.bundle.adapters)
        for name in bundle.adapters:
            with (bundle / f"adapters/{name}").downloaded() as folder:
                if bundle.has_trained_adapters:
                    self.model.load_adapter(str(folder), with_head=False, use_safetensors=True)
                else:
                    stored = json.loads((folder / "adapter_config.json").read_text())
                    self.model.add_adapter(name, AdapterConfig.load(stored["config"]))
        if bundle.has_trained_fusion:
            with (bundle / "fusion").downloaded() as folder:
                self.model.load_adapter_fusion(str(folder), use_safetensors=True)
        else:
            self.model.add_adapter_fusion(fusion, "dynamic")
        return fusion

    def _save_backbone(self, folder: Path) -> None:
        """Without the masked-LM head, which no longer fits it."""
        own = {
            name: weight
            for name, weight in self.model.base_model.named_parameters(self.model.base_model_prefix)
            if FUSION not in name and ADAPTERS not in name
        }
        self.model.config.save_pretrained(folder)
        safetensors.torch.save_file(
            copy_weights(own), folder / "model.safetensors", {"format": "pt"}
        )
