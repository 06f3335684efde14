"""python -m benchmarks.video_unet: a video UNet with a dynamic batch, at another batch size."""

import diffusers
import torch

import torch_dtype_passes as tdp

from .measures import quiet, relative_error, show

FRAMES = 3


def build():
    """It repeats its embeddings for each frame, by a count that it reads from a shape."""
    return diffusers.UNetSpatioTemporalConditionModel(
        in_channels=4,
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        block_out_channels=(32, 64),
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=24,
        layers_per_block=1,
        cross_attention_dim=16,
        num_attention_heads=(2, 4),
    ).eval()


def inputs(batch):
    video, prompt = torch.randn(batch, FRAMES, 4, 8, 8), torch.randn(batch, 1, 16)
    return video, torch.tensor(500.0), prompt, torch.rand(batch, 3)


@torch.no_grad()
def main():
    quiet()
    torch.manual_seed(0)
    model, batch, rows = build(), {0: torch.export.Dim.AUTO}, []
    for example in (1, 3):
        shapes = batch, None, batch, batch
        program = tdp.export(
            model, inputs(example), dynamic_shapes=shapes, target="onnxruntime-cpu"
        )
        args = inputs(2)
        rows.append((example, 2, relative_error(program(*args)[0], model(*args).sample)))
    show(("exported at batch", "run at batch", "error against eager"), rows)


if __name__ == "__main__":
    main()
