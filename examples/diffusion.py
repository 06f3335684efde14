"""A small UNet and VAE with random weights in float16, judged on the final image."""

import diffusers
import torch

import torch_dtype_passes as tdp

torch.manual_seed(0)
unet = diffusers.UNet2DModel(16, 4, 4, block_out_channels=(32, 32, 64, 64)).eval()
vae, scheduler = diffusers.AutoencoderKL().eval(), diffusers.DDIMScheduler(clip_sample=False)


def paint(seed):
    latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(seed))
    for time in scheduler.set_timesteps(20) or scheduler.timesteps:
        latents = scheduler.step(unet(latents, time).sample, time, latents).prev_sample.detach()
    return vae.decode(latents).sample.detach()


with tdp.record_samples(unet, 6) as steps, tdp.record_samples(vae.decode) as latents:
    in_float32 = paint(0)
half_unet = tdp.export(tdp.lower_precision(unet, torch.float16, steps))
half_vae = tdp.export(tdp.lower_precision(vae.decode, torch.float16, latents))
with tdp.substitute(unet, half_unet), tdp.substitute(vae.decode, half_vae):
    print("The image is off by", error := paint(0).dist(in_float32) / in_float32.norm())
