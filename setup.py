"""The wheel's layout, and the ops that ZEROPP_BUILD_OPS=1 compiles into it."""

import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).resolve().parent))
from op_builder import ALL_OPS, BuildError, cache, prebuild


class BuildWithOps(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "zeropp")
        shutil.rmtree(package, ignore_errors=True)  # or an earlier build's files would be shipped
        super().run()
        if not PREBUILT_OPS:
            return
        # An editable install has no wheel to hold them.
        folder = cache.writable_folder() if self.editable_mode else package / "op_builder/prebuilt"
        folder.mkdir(exist_ok=True)
        prebuild.build_all([ALL_OPS[name]() for name in PREBUILT_OPS], folder.resolve())
        if not self.editable_mode:
            for lock in folder.glob(".*.lock"):
                lock.unlink()


class TaggedIfPrebuilt(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(PREBUILT_OPS)


try:
    PREBUILT_OPS = prebuild.ops_asked_for()
    setup(
        packages=[
            *find_packages(include=["zeropp", "zeropp.*"], exclude=["zeropp.op_builder"]),
            "zeropp.op_builder",
            "zeropp.csrc",
        ],
        package_dir={"zeropp": "zeropp", "zeropp.op_builder": "op_builder", "zeropp.csrc": "csrc"},
        package_data={
            "zeropp": ["py.typed"],
            "zeropp.csrc": ["**/*"],
            "zeropp.integrations": ["site/*.py", "site/bin/*", "site/*.dist-info/METADATA"],
        },
        include_package_data=False,
        cmdclass={"build_py": BuildWithOps},
        distclass=TaggedIfPrebuilt,
    )
except BuildError as error:
    sys.exit(f"zeropp: {error}")
