"""The public entry points with a `sizes` keyword, so small inputs use large jobs' code paths."""

from tfrecast import pipelines, transforms
from tfrecast.pipelines import cli
from tfrecast.sizes import ACTIVE_SIZES


def _accept_sizes(function):
    def call_with_sizes(*arguments, sizes=None, **options):
        with ACTIVE_SIZES.set(sizes or ACTIVE_SIZES.get()):
            return function(*arguments, **options)

    return call_with_sizes


convert = _accept_sizes(pipelines.convert)
diff = _accept_sizes(pipelines.diff)
infer = _accept_sizes(pipelines.infer)
read = _accept_sizes(pipelines.read)
stats = _accept_sizes(pipelines.stats)
validate = _accept_sizes(pipelines.validate)
main = _accept_sizes(cli.main)
# Importing `Convert` imports Beam, which conftest.py must configure first.
Convert = _accept_sizes(lambda **options: transforms.Convert(**options))
