from spack.package import depends_on
from spack_repo.builtin.packages.py_tensorflow_estimator import package as builtin


class PyTensorflowEstimator(builtin.PyTensorflowEstimator):
    """Spack's own recipe names these dependencies only up to 2.14, and 2.15 imports them while it builds."""

    depends_on("py-tensorflow@2.15", when="@2.15", type=("build", "run"))
    depends_on("py-tensorboard@2.15", when="@2.15", type=("build", "run"))
    depends_on("py-keras@2.15", when="@2.15", type=("build", "run"))
