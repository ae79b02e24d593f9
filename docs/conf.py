"""Sphinx settings. Build with: sphinx-build --fail-on-warning docs build/manual"""

project = html_title = "jaxgmm"
extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
templates_path = ["templates"]
exclude_patterns = ["templates"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = napoleon_use_rtype = False
autosummary_context = {
    # Results and reports are made by the calls, so their constructors are not shown.
    "made_by_users": [
        *("Mixture", "Prior", "EM", "BlockedGibbs", "CollapsedGibbs"),
        *("GaussianMixture", "BayesianGaussianMixture", "GibbsGaussianMixture"),
    ]
}
