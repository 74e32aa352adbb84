"""The inference methods that can be chosen by name, and the one that ``"auto"`` is."""

from ppl_mlp._internal.settings import Auto, Registry
from ppl_mlp.density import Target
from ppl_mlp.inference.defaults import prefers_minibatches
from ppl_mlp.inference.dropout import Dropout
from ppl_mlp.inference.ensemble import Ensemble
from ppl_mlp.inference.hmc import HMC
from ppl_mlp.inference.ivon import IVON
from ppl_mlp.inference.laplace import Laplace
from ppl_mlp.inference.map import MAP
from ppl_mlp.inference.mclmc import MCLMC
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.nuts import NUTS
from ppl_mlp.inference.prior_predictive import PriorPredictive
from ppl_mlp.inference.sghmc import SGHMC
from ppl_mlp.inference.smc import SMC
from ppl_mlp.inference.svi import SVI
from ppl_mlp.inference.swag import SWAG
from ppl_mlp.inference.traits import Traits

METHODS: Registry[Method] = Registry(
    "method",
    Method,
    {
        "map": MAP,
        "laplace": Laplace,
        "svi": SVI,
        "hmc": HMC,
        "nuts": NUTS,
        "mclmc": MCLMC,
        "sghmc": SGHMC,
        "dropout": Dropout,
        "ensemble": Ensemble,
        "smc": SMC,
        "swag": SWAG,
        "ivon": IVON,
        "prior_predictive": PriorPredictive,
    },
)


def parse_method(given: object) -> Method | Auto:
    """Check a method or its name. ``"auto"`` has to wait for the problem."""
    return "auto" if isinstance(given, str) and given.lower() == "auto" else METHODS.parse(given)


def method_for(given: Method | Auto, target: Target) -> Method:
    return default_sampler(target) if isinstance(given, str) else given


def default_sampler(target: Target) -> Sampler:
    """Return the sampler that predicts best for its time, on a problem of this size."""
    if not target.program.predicts:
        # Its parameters are the result, and only NUTS reports where it fails to explore them.
        return NUTS(draws=1000)
    if prefers_minibatches(Traits.of(target)):
        # Four long chains predict better than eight short ones. Fused predictions need the draws.
        return SGHMC(chains=4, warmup=40, draws=128)
    return MCLMC() if target.dim > 1 else NUTS()
