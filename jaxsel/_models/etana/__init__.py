"""A fitted ETANA policy: what is believed after each value, and when to stop reading.

The paper is Liyanage, Zois and Chelmis, "On-the-Fly Joint Feature Selection and Classification"
(2020). `jaxsel.etana` fits these records and runs them compiled; `jaxsel.serving` runs them on
NumPy arrays.
"""
