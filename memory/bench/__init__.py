"""`rolltap memory bench`: does memory help this model?"""
