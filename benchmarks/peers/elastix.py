"""elastix, with the case's metric, grid and penalty, and otherwise its defaults."""

import tempfile

import numpy as np

from benchmarks.problems.image_pairs import BENDING_WEIGHT, Case
from examples.registration import voxels

METRICS = {
    "mean_squares": "AdvancedMeanSquares",
    "mutual_information": "AdvancedMattesMutualInformation",
}


def build_elastix(case: Case):
    """Returns a function that registers, and one for the last run's positions."""
    import itk

    settings = itk.ParameterObject.GetDefaultParameterMap(case.transform)
    settings["Metric"] = (METRICS[case.metric], *settings["Metric"][1:])
    settings["WriteResultImage"] = ("false",)
    if case.transform == "bspline":
        settings["FinalGridSpacingInPhysicalUnits"] = (str(case.spacing),)
        settings["Metric1Weight"] = (str(BENDING_WEIGHT),)
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(settings)
    fixed, moving = map(itk.image_from_array, (case.fixed, case.moving))
    method = itk.ElastixRegistrationMethod.New(
        fixed, moving, parameter_object=parameters, log_to_console=False
    )

    def register_images() -> None:
        method.Modified()
        method.Update()

    def get_positions() -> np.ndarray:
        with tempfile.TemporaryDirectory() as output_directory:
            field = itk.transformix_deformation_field(
                moving,
                method.GetTransformParameterObject(),
                output_directory=output_directory,
            )
        # ITK lists coordinates from the last axis to the first.
        return voxels(case.fixed.shape) + itk.array_from_image(field)[..., ::-1]

    return register_images, get_positions
