"""Warps a photograph in three known ways, and recovers each warp."""

import skimage

from examples.registration import mean_error, random_warp, register, resample, voxels

moving = skimage.util.img_as_float32(skimage.data.coins())
for transform in ("rigid", "affine", "bspline"):
    truth = random_warp(moving.shape, transform)
    result = register(resample(moving, truth), moving, transform)
    before = mean_error(voxels(moving.shape), truth)
    after = mean_error(result.positions(), truth)
    print(f"{transform:8} mean error {before:5.2f} -> {after:.3f} pixels")
