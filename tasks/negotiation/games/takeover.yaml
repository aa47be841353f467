# The issues and stakes follow the Rio Copa teaching case (Bontempo and Iyengar, 2008), as Davidson et al. (2024) use it.
name: takeover
description: >-
  An international food group wants to buy a sauce maker that one family has run for three generations.
  Both want the sale to go through, and a few terms are still open.
parties: [Buyer, Seller]
issues:
  - name: financing terms
    issue_type: integrative
    descriptions:
      - How much of the price is paid on signing.
      - How much of the price is paid on signing.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &financing_terms [20 million now, 21 million now, 22 million now, 23 million now, 24 million now, 25 million now, 26 million now, 27 million now, 28 million now, 29 million now, 30 million now]
      - *financing_terms
  - name: family employees
    issue_type: integrative
    descriptions:
      - How many members of the family keep their jobs.
      - How many members of the family keep their jobs.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &family_employees [0 employees, 1 employee, 2 employees, 3 employees, 4 employees, 5 employees, 6 employees, 7 employees, 8 employees, 9 employees, 10 employees]
      - *family_employees
  - name: non-compete period
    issue_type: distributive
    descriptions:
      - How long the family must stay out of the trade.
      - How long the family must stay out of the trade.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &non_compete_period [10 years, 9 years, 8 years, 7 years, 6 years, 5 years, 4 years, 3 years, 2 years, 1 year, 0 years]
      - *non_compete_period
  - name: contingent liability
    issue_type: compatible
    descriptions:
      - The share of any past claims that a joint insurance covers.
      - The share of any past claims that a joint insurance covers.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &contingent_liability [0 percent, 10 percent, 20 percent, 30 percent, 40 percent, 50 percent, 60 percent, 70 percent, 80 percent, 90 percent, 100 percent]
      - *contingent_liability
issue_weights:
  - [2500, 1000, 1500, 500]
  - [1000, 2500, 1500, 500]
