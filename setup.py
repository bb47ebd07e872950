"""Builds the optional Atari kernel. Without a C compiler, or with ENVKIT_NO_KERNEL=1, the wheel is pure Python."""

import os
import sys
import sysconfig
import tempfile

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel

KERNEL = Extension(
    "envkit.atari._kernel",
    ["envkit/atari/kernel.c"],
    # Fused multiply-adds would round differently from OpenCV.
    extra_compile_args=["/fp:precise"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,
)
# A free-threaded Python has no stable ABI.
WANTED = os.environ.get("ENVKIT_NO_KERNEL") != "1" and not sysconfig.get_config_var("Py_GIL_DISABLED")


class Wheel(bdist_wheel):
    """Tags the wheel for every platform if the kernel did not compile."""

    def run(self):
        self.run_command("build_ext")
        if not any(map(os.path.exists, self.get_finalized_command("build_ext").get_outputs())):
            self.distribution.ext_modules, self.root_is_pure = [], True
        super().run()


with tempfile.TemporaryDirectory() as scratch:  # A build folder that is kept would put deleted modules in the wheel.
    setup(
        ext_modules=[KERNEL] if WANTED else [],
        cmdclass={"bdist_wheel": Wheel},
        options={"build": {"build_base": scratch}, "bdist_wheel": {"py_limited_api": WANTED and "cp310"}},
    )
