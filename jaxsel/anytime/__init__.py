from jaxsel.anytime.fitting import fit
from jaxsel.anytime.path import Path, predict
