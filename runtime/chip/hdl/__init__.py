"""The chip in Amaranth. `top.py` joins the parts."""
